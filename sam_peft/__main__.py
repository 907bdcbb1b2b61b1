from sam_peft.cli import main

raise SystemExit(main())
