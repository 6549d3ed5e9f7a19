"""A task is made of data, rewards and environments. Workers run the code that users bring."""
