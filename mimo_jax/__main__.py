from mimo_jax.cli.main import run

if __name__ == "__main__":
    run()
