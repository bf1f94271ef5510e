import itertools

import jax
import pytest

import edm_jax as edm
from edm_jax import registry
from edm_jax.diffusion.schedules import LinearSchedule, VESchedule, VPSchedule

SOLVERS, PARAMETERISATIONS = (
    [registry.lookup(kind, name) for name in registry.names(kind)] for kind in ("solver", "parameterisation")
)


@pytest.mark.parametrize("classes", [SOLVERS, PARAMETERISATIONS, [LinearSchedule, VESchedule, VPSchedule]])
def test_no_two_choices_share_a_structure(classes):
    for one, other in itertools.combinations(classes, 2):
        assert jax.tree.structure(one()) != jax.tree.structure(other())


@pytest.mark.slow
def test_jit_never_runs_one_solvers_program_for_another():
    # With this many, hashes collide in jit's cache.
    solvers = [type(f"Solver{i}", (edm.Euler,), {"order": i})() for i in range(150)]
    order_of = jax.jit(lambda solver, zero: zero + solver.order)
    assert [int(order_of(solver, 0)) for solver in solvers] == list(range(150))
