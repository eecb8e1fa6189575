from textenv.data.answers import load_demonstrations as load_demonstrations
