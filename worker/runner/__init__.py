"""The shard runner: claims shards from the store, feeds a model, and checkpoints its answers.

    thread           owns
    main             `Runner`, `RunningLines`, `ModelSwitcher`, pending lines, circuit breakers
    claimer          `ShardClaimer`, and each `JobHandle`'s list of free shards
    one for a shard  that `LeasedShard`'s lease, and its writes to the store

Only an object's own methods assign its fields. Any thread may read the public ones.
"""
