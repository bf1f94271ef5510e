"""Trains, samples and scores diffusion models.

  edm-jax --config=demo                     trains in runs/demo; the same line resumes
  edm-jax --config=demo --workdir=runs/x --config.data.source=photos/ --config.data.resolution=32
  edm-jax --mode=sample --model=runs/demo --seeds=0-63 --out=out
  edm-jax --mode=evaluate --model=runs/demo
  edm-jax --mode=sweep --config=sweeps/churn --model=runs/demo
  edm-jax --mode=sweep --model=runs/a --model=runs/b --out=runs/table
  edm-jax --mode=tune --model=runs/demo --evaluations=10
  edm-jax --mode=distill --model=runs/demo
  edm-jax --mode=export --model=runs/x --out=for-diffusers
  edm-jax --mode=prepare --config.data.source=photos/ --config.data.resolution=64 --out=photos64
  edm-jax --mode=inpaint --model=runs/x --images=photo.png --mask=mask.png --seeds=0-7

Any setting is changed with --config.NAME=VALUE. --settings lists them.
"""

import gc
import sys
from collections.abc import Sequence

from edm_jax.cli.request import describe_flags, parse_request
from edm_jax.errors import UserError
from edm_jax.runtime.pages import restart_with_huge_pages
from edm_jax.settings.table import describe_settings

# Importing and tracing make millions of objects that stay, which Python by default searches again and again.
_ALLOCATIONS_A_COLLECTION = 50_000


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help", "--helpfull"} & set(arguments):
        print(f"{__doc__}\n{describe_flags()}")
        return 0 if arguments else 2
    if "--settings" in arguments:
        print(describe_settings())
        return 0
    restart_with_huge_pages()
    try:
        request = parse_request(arguments)
        gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
        # Only now, as importing JAX takes seconds that a typing mistake should not wait for.
        from edm_jax.cli.commands import run

        run(request)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
