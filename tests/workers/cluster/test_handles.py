from stepwell.workers.cluster.handles import Pending, WorkerGroup


class Counter:
    def __init__(self, rank):
        self.total = 100 * rank

    def add(self, amount, *, times=1):
        self.total += amount * times
        return self.total


def group_of(workers):
    def submit(calls):
        pairs = list(zip(workers, calls, strict=False))
        return Pending({}, lambda: [getattr(worker, call.method)(*call.args, **call.kwargs) for worker, call in pairs])

    return WorkerGroup(len(workers), submit)


def test_each_form_of_call_reaches_its_ranks_with_its_arguments():
    group = group_of(workers := [Counter(rank) for rank in range(3)])
    assert group.as_one.add(1, times=2) == 2
    assert group.first.add(3) == 5
    assert group.each(lambda counter: counter.add(0)) == [5, 102, 202]
    assert group.map(lambda counter, amount: counter.add(amount), [10, 20]) == [15, 122]
    pending = group.submit(lambda counter, rank: counter.add(rank))
    assert [each.total for each in workers] == [15, 122, 202]
    assert pending.results() == [15, 123, 204]
