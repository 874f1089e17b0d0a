"""Update rules, exploration, step sizes, and the loop that runs them over seeds."""
