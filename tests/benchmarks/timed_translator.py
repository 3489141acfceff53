"""Times translations on request, so that two releases can take turns within milliseconds.

It reads a JSON job on each line, and answers with the seconds and the texts. With an argument, it
imports the rnnserve that is installed in that folder.
"""

import json
import sys
import time
from functools import cache

if sys.argv[1:]:
    sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
    sys.path.insert(0, sys.argv[1])

from rnnserve import Translator

opened = cache(lambda bundle, threads: Translator(bundle, backend="cpu", threads=threads))

for line in sys.stdin:
    bundle, threads, batches, options = json.loads(line)
    translator = opened(bundle, threads)
    started = time.perf_counter()
    texts = [each.text for batch in batches for each in translator.translate(batch, **options)]
    print(json.dumps([time.perf_counter() - started, texts]), flush=True)
