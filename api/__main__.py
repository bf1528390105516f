from pillion.api.cli import main

main()
