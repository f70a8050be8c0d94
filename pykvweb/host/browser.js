// Downloads and tokenizer set-up for host/browser.py. Both handle more bytes than should cross into Python.

export async function download(url, token) {
  // Browsers drop this header on a redirect to another origin.
  const response = await fetch(url, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
  const reader = response.body?.getReader();
  let held = new Uint8Array();
  return {
    status: response.status,
    close: () => void reader?.cancel().catch(() => {}),
    async take(count) {
      const parts = [];
      let size = 0;
      while (reader && size < count) {
        if (!held.length) {
          const { done, value } = await reader.read();
          if (done) break;
          held = value;
        }
        parts.push(held.subarray(0, count - size));
        held = held.subarray(parts.at(-1).length);
        size += parts.at(-1).length;
      }
      const bytes = new Uint8Array(size);
      parts.reduce((offset, part) => (bytes.set(part, offset), offset + part.length), 0);
      return bytes;
    },
  };
}

const split = (Regex) => ({ type: "Split", pattern: { Regex }, behavior: "Isolated", invert: false });
const SPACE = "\\p{White_Space}";
const WORDS = `'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^${SPACE}\\p{L}\\p{N}]+|${SPACE}+(?![^${SPACE}])|${SPACE}+`;

// JavaScript's \d is ASCII, and its \s has U+FEFF in place of U+0085. The steps that use them are spelled out.
function mend(step) {
  if (step?.type === "Sequence") return { ...step, pretokenizers: step.pretokenizers.map(mend) };
  if (step?.type === "Digits") return split(step.individual_digits ? "\\p{N}" : "\\p{N}+");
  if (step?.type === "ByteLevel" && step.use_regex !== false && !step.add_prefix_space) {
    return { type: "Sequence", pretokenizers: [split(WORDS), { ...step, use_regex: false }] };
  }
  return step;
}

export function tokenizer({ Tokenizer }, text) {
  const description = JSON.parse(text);
  description.pre_tokenizer = mend(description.pre_tokenizer);
  const inner = new Tokenizer(description, { clean_up_tokenization_spaces: false });
  return {
    encode: (text, special) => inner.encode(text, { add_special_tokens: special }).ids,
    decode(ids) {
      // A model may have more logits than its tokenizer has tokens.
      const known = ids.filter((id) => inner.id_to_token(id) !== undefined);
      return known.length ? inner.decode(known, { skip_special_tokens: true }) : "";
    },
  };
}
