"""The commands that start and stop this machine's queue by hand."""

import click

from raytrain.cli.display.output import echo


@click.group(short_help="Pause this machine's queue, or go on after a reboot.")
def queue() -> None:
    """Pause the queue of --detach on this machine, or go on after a pause or a reboot.

    \b
    raytrain runs --status queued
    raytrain queue stop
    raytrain queue start
    """


@queue.command()
def start() -> None:
    """Go on with the runs that wait. Any command with --detach does that too.

    \b
    raytrain queue start
    """
    from raytrain.launch.queue import control
    from raytrain.launch.resources import count
    from raytrain.runs import queued
    from raytrain.system import optional

    optional.require("ray", "The queue")
    control.idle_seconds()
    with queued.lock():
        if waiting := control.waiting():
            control.start()
    echo(
        f"The queue goes on with {count(len(waiting), 'run')}." if waiting else "No run is queued."
    )


@queue.command()
def stop() -> None:
    """Start no more runs. Those that have begun go on, and the others stay queued.

    \b
    raytrain queue stop
    """
    from raytrain.launch.queue import control
    from raytrain.launch.resources import count

    told = "The queue has stopped" if control.stop() else "The queue is not running"
    if left := control.waiting():
        told += f", with {count(len(left), 'run')}. `raytrain queue start` goes on"
    echo(f"{told}.")


COMMANDS = (queue,)
