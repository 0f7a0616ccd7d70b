"""The probe's source. `make generate` bundles it into ../sitecustomize.py, so it must run on Python 3.8.

It sits one folder down because the folder above goes on a job's PYTHONPATH, where `host.py` would hide a module
of the job's. It is compiled in three stages, so that a process pays only for what it reaches:

    any Python        boot, pristine
    torch imported    runner, settings, naming, hooks, steps, garbage
    a group is made   loop and the rest, in the probe's own thread

    loop      when to look, sample and publish          probe      what goes into a record
    world     the rank's identity and its groups        host       where its Python threads stand
    recorder  the calls into PyTorch's recorder         entries    what its entries mean; `analyze` uses it too
    trainer   which thread runs the training loop       traffic    what it moves over its sockets
    gpu       which GPU is the rank's                   backends   which reader serves a group, or why none can
    words     what the line that it is at calls         waits      what it waits for, and how long it has before
    polling   whether a sleep is part of a loop that waits for something to come
    released_gil  reads a whole ring while the rank's Python runs on

A second thread, `sampler`, follows the rank's pace and keeps its account:

    pace      when to sample, and what a step is        activities  what the training thread does
    steps     counts the optimizer's steps              garbage     times the collector, or holds it off
    own_time  the rank's own time in single steps       pipeline    its stage
    history   its latest steps, and its best            profiles    sums those up for the record
    account   where its time went                       workers     whether its DataLoader's workers are busy
    bookkeeper  feeds the account, with or without the pace

There is one `reader.Reader` for each kind of recorder:

    nccl      the old NCCL backend's own. `driver` tells whether reading it could block.
    gloo      gloo's own, to PyTorch 2.15
    hooked    the one that a hook fills, for any other backend
    nccl2     the same for the new NCCL backend. `watchdogs` finds the threads that count its completions.

PyTorch's control-plane server would answer even while the GIL is held. It is not used, because it logs a line, and can
abort a rank when a forked child exits.
"""
