from redkiln.cli import main

main()
