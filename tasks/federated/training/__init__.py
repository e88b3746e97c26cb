"""A federated round: sampling clients, their local steps and the server's update."""
