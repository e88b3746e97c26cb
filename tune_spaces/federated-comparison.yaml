# Algorithms by heterogeneity, each cell with its own rate. Run it with --seeds 3 --test-all, then:
#   raytrain compare SEARCH --rows algorithm --columns heterogeneity
task: federated
federated.algorithm: grid(fedavg, scaffold, episode_mem)
federated.heterogeneity: grid(0.3, 0.7, 0.95)
optim.lr: grid(0.03, 0.1, 0.3)
