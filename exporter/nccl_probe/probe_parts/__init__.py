"""The probe's source. `make generate` bundles it into ../sitecustomize.py, so it must run on Python 3.8.

It sits one folder down because the folder above goes on a job's PYTHONPATH, where `host.py` would hide a module
of the job's. It is compiled in three stages, so that a process pays only for what it reaches:

    any Python        boot, pristine
    torch imported    runner, settings
    a group is made   loop and the rest, in the probe's own thread

    loop      when to look, sample and publish          probe      what goes into a record
    world     the rank's identity and its groups        host       where its Python threads stand
    nccl      positions from NCCL's counters            gloo       positions from gloo's entries
    recorder  the calls into PyTorch's recorder         entries    what its entries mean; `analyze` uses it too
    driver    whether a dump could block                gpu        which GPU is the rank's
    trainer   which thread runs the training loop       traffic    what it moves over its sockets
"""
