"""The `ray` command, for a node whose actors start through raytrain's `setup_worker.py`."""

from raytrain.launch.ray import setup_worker

if __name__ == "__main__":
    from ray.scripts.scripts import main

    setup_worker.install()
    main()
