from nccl_exporter.cli import main

raise SystemExit(main())
