from repertory.cli import main

main(prog_name="repertory")
