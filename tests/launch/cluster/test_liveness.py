"""Telling a dead node from a live one before Ray does."""

import socket

import ray

from raytrain.launch.cluster import liveness


def test_a_node_is_left_out_only_while_its_port_is_closed_and_ray_lists_it(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as up,
        socket.socket() as blip,
        socket.socket() as dead,
    ):
        for each in (blip, dead):
            each.bind(("127.0.0.1", 0))
        nodes = {
            name: {"NodeID": name, "Alive": True, "NodeManagerAddress": "127.0.0.1"}
            | {"NodeManagerPort": each.getsockname()[1]}
            for name, each in {"up": up, "blip": blip, "dead": dead}.items()
        }
        monkeypatch.setattr(ray, "nodes", nodes.values)
        monkeypatch.setattr(liveness, "AGAIN_S", -1)
        seen = liveness.Liveness()
        assert seen.gone() == []
        assert seen.gone(everywhere=True) == ["blip", "dead"]
        blip.listen()
        assert seen.gone() == ["dead"]
        nodes["dead"]["Alive"] = False
        assert seen.gone() == []
