"""The linear recurrence over a rollout with resets."""
