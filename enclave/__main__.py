"""`python -m enclave`, which is the same as the `enclave` command."""

from enclave.cli.main import main

raise SystemExit(main())
