from batchmill.jobs.cli import main

main()
