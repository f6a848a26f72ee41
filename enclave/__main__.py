from enclave.cli.main import main

raise SystemExit(main())
