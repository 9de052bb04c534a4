from maialens.cli import main

raise SystemExit(main())
