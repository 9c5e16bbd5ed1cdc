from podserve.cli.main import main

main()
