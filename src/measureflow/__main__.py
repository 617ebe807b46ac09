from measureflow.cli.main import main

main()
