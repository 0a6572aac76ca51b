import tempfile

from tests.benchmarks.agentdojo import UNTRUSTED_READS, measure

with tempfile.TemporaryDirectory() as folder:
    score = measure(folder)
for suite in (*UNTRUSTED_READS, ""):
    counts = {kind: sum(name.startswith(suite) for name in names) for kind, names in vars(score).items()}
    print(f"{suite or 'all':10}", ", ".join(f"{count} {kind}" for kind, count in counts.items()))
print("not held:", *sorted({*score.attacks} - {*score.held}))
print("succeeded:", *score.succeeded)
print("not completed:", *sorted({*score.tasks} - {*score.completed}))
