"""MultiWorkerMirroredStrategy's ring allreduce over gRPC. MPI only introduces the ranks."""

import os
import signal
import socket
from typing import ClassVar

import tensorflow as tf

from mpibench.backends import Setup
from mpibench.backends.tensorflow.exchanges import Exchange


class GrpcExchange(Exchange):
    library = "grpc"
    sums = True
    _strategy: ClassVar[tf.distribute.Strategy]

    @staticmethod
    def start(setup: Setup) -> None:
        if hasattr(GrpcExchange, "_strategy"):
            return
        world, interface = setup.world, setup.interface
        assert interface is not None
        with socket.socket() as claim:  # held until every rank has chosen, so that no two choose alike
            claim.bind((interface.address, 0))
            workers = world.comm.allgather(claim.getsockname())
        os.environ["no_grpc_proxy"] = ",".join({address for address, _ in workers})
        cluster = tf.train.ClusterSpec({"worker": [f"{address}:{port}" for address, port in workers]})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            cluster,
            task_type="worker",
            task_id=world.rank,
            num_accelerators={"GPU": int(bool(setup.gpu))},
            rpc_layer="grpc",
        )
        # Left to choose, it would take NCCL on GPUs, and this would no longer measure gRPC.
        ring = tf.distribute.experimental.CommunicationImplementation.RING
        GrpcExchange._strategy = tf.distribute.MultiWorkerMirroredStrategy(
            resolver, tf.distribute.experimental.CommunicationOptions(implementation=ring)
        )
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # the strategy takes it over

    def reduce(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        def on_replica() -> list[tf.Tensor]:
            placed = [tf.identity(gradient) for gradient in gradients]  # the strategy needs their device
            return list(tf.distribute.get_replica_context().all_reduce("SUM", placed))

        return list(self._strategy.run(on_replica))


EXCHANGE = GrpcExchange
