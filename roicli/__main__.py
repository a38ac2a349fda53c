from roicli.cli.main import main

main()
