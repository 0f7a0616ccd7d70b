"""Where GPU time goes. docs/goodput.md has the phases and the limits.

No node knows the whole job's phase. So each claims seconds, for each slot of the wall clock, and a claim can only
grow. The rules take the largest claim of any node, so hearing a claim twice changes nothing. The cause of a pause
may show minutes after it began, so each node repeats its last six slots, of three minutes, at every scrape. The probe
keeps its own six. So either Prometheus or the daemon can be down for 15 minutes.

    phases    the phases, the claims, and which claim wins     spans    stretches of time
    table     one node's claims for one job                    totals   a period's sums, and what they suggest
"""
