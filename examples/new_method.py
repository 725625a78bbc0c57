"""Define a new method, AdaBelief (Zhuang et al., 2020). It inherits every shared option."""

import keras
from keras import ops
from sklearn.datasets import load_digits

import keras_adaptive as ka


@ka.register
class AdaBelief(ka.Optimizer):
    """Adam whose second moment s is that of g − m, the error of the momentum as a prediction."""

    is_elementwise = True  # Optional. Small variables are then updated as one tensor.

    def __init__(self, learning_rate=1e-3, beta_1=0.9, beta_2=0.999, **options):
        super().__init__(learning_rate, **options)
        self.beta_1 = ka.checks.fraction("beta_1", beta_1)
        self.beta_2 = ka.checks.fraction("beta_2", beta_2)

    def slots(self, view):
        return ["m", "s"]

    def rule(self, g, w, state, now):
        m = self.beta_1 * state.m + (1 - self.beta_1) * g
        s = self.beta_2 * state.s + (1 - self.beta_2) * (g - m) ** 2 + 1e-16
        m_hat, s_hat = m * now.correction(self.beta_1), s * now.correction(self.beta_2)
        return -now.rate * m_hat / (ops.sqrt(s_hat) + 1e-16), {"m": m, "s": s}


x, y = load_digits(return_X_y=True)
model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
)
optimizer = AdaBelief(1e-2, weight_decay=0.1, global_clipnorm=1.0, state_dtype="bfloat16")
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x / 16, y, epochs=5, validation_split=0.2, verbose=2)
