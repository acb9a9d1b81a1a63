from tests.support import run_python


def test_a_few_random_loops_agree_with_the_cpu():
    """`make failures` checks 2,000 from fresh seeds."""
    run_python("""
        from tests.failures.loops import check, random_recipe
        for seed in range(8):
            check(random_recipe(seed))
    """)
