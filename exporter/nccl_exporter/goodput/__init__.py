"""Where GPU time goes. docs/goodput.md has the method.

No node knows the whole job's phase. So each claims seconds, for each slot of the wall clock, and a claim can only
grow. The rules take the largest claim of any node, so hearing a claim twice changes nothing.

    phases    the phases, the claims, and which claim wins     spans    stretches of time
    table     one node's claims for one job                    totals   a period's sums, and what they suggest
"""
