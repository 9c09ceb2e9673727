from support.bench.table import main

main()
