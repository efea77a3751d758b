"""Getting and setting the state of models and optimizers, however a strategy has laid it out."""
