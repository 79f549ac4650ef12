def mutated(sample, choices):
    """The sample with a few runs of its bytes replaced by the fuzzer's."""
    for _ in range(choices.ConsumeIntInRange(0, 3)):
        start = choices.ConsumeIntInRange(0, len(sample))
        end = start + choices.ConsumeIntInRange(0, 4)
        inserted = choices.ConsumeBytes(choices.ConsumeIntInRange(0, 9))
        sample = sample[:start] + inserted * choices.PickValueInList([1, 1, 1, 1, 30, 1500]) + sample[end:]
    return sample
