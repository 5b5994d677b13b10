from kandev_trio.cli.main import main

main()
