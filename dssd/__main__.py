from dssd.cli import main

raise SystemExit(main())
