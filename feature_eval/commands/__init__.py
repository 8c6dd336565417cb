"""The work of each command, which its module in feature_eval imports after the arguments."""
