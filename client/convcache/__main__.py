from convcache._cli import main

main(prog_name="convcache")
