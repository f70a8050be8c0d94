from pykvweb.cli.main import main

raise SystemExit(main())
