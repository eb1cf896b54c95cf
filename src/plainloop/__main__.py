from plainloop.cli import main

raise SystemExit(main())
