#!/usr/bin/env bash
# Trains on one node of a job. Any scheduler can run it, once on each node:
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=first-node torchrun.sh RECIPE [KEY=VALUE]...
#
# RANKS_PER_NODE is every GPU unless it is set. After a rank dies or hangs, training restarts up to RESTARTS times.
set -euo pipefail

# torchrun would listen on every interface.
if [[ ${NODES:?Set NODES to the number of nodes.} == 1 ]]; then
    exec fromzero run --until train "$@" ${RANKS_PER_NODE:+"train.ranks=$RANKS_PER_NODE"}
fi

# torchrun kills its ranks this many seconds after a stop signal, saved or not. In torch 2.11 it is always 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

exec torchrun \
    --nnodes "$NODES" \
    --node-rank "${NODE_RANK:?Set NODE_RANK to the number of this node, from 0.}" \
    --master-addr "${MASTER_ADDR:?Set MASTER_ADDR to the address of node 0.}" \
    --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --max-restarts "${RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 \
    --no-python fromzero train "$@"
