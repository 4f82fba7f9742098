"""Keeps the servers of any engine in step with a trainer. docs/sync.md is the manual.

The first trainer directs everything, by calls to the other trainers and to the servers' workers. Each worker says what
its engine's loader would do with the trainer's tensors, the first trainer compiles programs from that, and a *group* of
the trainers and some servers' workers runs them inside the engine's reload. (The keyword `group` is torch's group of
the trainers alone.)

    on every trainer        sync.py (start here), connect.py, settings.py, trainer.py, source.py, clients.py, stats.py
    on the first trainer    director.py, fleet.py, server.py, update.py, groups.py, checks.py, instalments.py,
                            quantized.py
    on both ends            protocol.py, group.py, needs.py, buffers.py
    in a server             supervisor.py, beside the scheduler
    in a worker             worker.py, session.py, reload.py, served_model.py, engine.py, origin.py;
                            to trace its loader, survey.py, tracer.py, strided.py and skeleton.py

An engine's folder in `integrations/` has a `Client`, a `Scheduler` and a `WorkerEngine`, and installs them.
"""
