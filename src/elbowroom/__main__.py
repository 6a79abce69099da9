from elbowroom.cli.main import main

raise SystemExit(main())
