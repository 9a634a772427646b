from pentagym.cli import main

main()
