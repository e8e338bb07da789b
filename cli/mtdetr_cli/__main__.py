from mtdetr_cli.main import main

raise SystemExit(main())
