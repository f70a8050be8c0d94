"""Tokens, chat templates and streamed text, against transformers."""

import shutil

import pytest
import transformers

import pykvweb as kv
from pykvweb.host import load_tokenizer
from pykvweb.llm.chat import ChatTemplate
from pykvweb.llm.text import TextStream
from tests.llm.models import real_tokenizer
from tests.support import HARD_STRINGS

MESSAGES = [{"role": "user", "content": "Is 1 < 2 & {{ 3 }}?"}]


async def test_ids_match_transformers(tuned, tiny):
    llm = await kv.load(tiny[0], device=tuned, format="f32")
    assert [llm.encode(text) for text in HARD_STRINGS] == real_tokenizer()(HARD_STRINGS).input_ids
    assert llm.encode(MESSAGES) == real_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids


async def test_a_start_token_is_not_doubled_and_tojson_does_not_escape(tuned, tiny, tmp_path):
    folder = shutil.copytree(tiny[0], tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    tools = [{"name": "f", "description": "a<b é"}]
    llm = await kv.load(folder, device=tuned, format="f32")
    assert llm.encode(MESSAGES, tools=tools) == tokenizer.apply_chat_template(MESSAGES, tools=tools).input_ids
    assert llm.encode(MESSAGES).count(tokenizer.bos_token_id) == llm.encode("Hi").count(tokenizer.bos_token_id) == 1


def test_templates_run_in_the_sandbox():
    with pytest.raises(kv.ModelError, match="SecurityError"):
        ChatTemplate({}, "{{ messages.__class__.__mro__ }}").render(MESSAGES)


async def test_the_stream_gives_whole_characters():
    tokenizer = await load_tokenizer(real_tokenizer().backend_tokenizer.to_str())
    stream = TextStream(tokenizer, tokenizer.encode("Say:", False))
    pieces = [stream.add(token, last=False) for token in tokenizer.encode(" 猫 🐈‍⬛ ok", False)]
    assert "".join(pieces) == " 猫 🐈‍⬛ ok"
    assert "" in pieces
