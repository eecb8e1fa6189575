"""Text generation as Gymnasium envs, and the contract that wrappers and agents rely on."""
