import support.startup  # noqa: F401  Ctrl-C during the slow imports ends quietly

if __name__ == "__main__":  # a worker process imports this file too
    from support.claims.command import main

    main()
