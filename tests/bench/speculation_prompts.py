"""The prompts of the speculation benchmark."""

_ACCOUNT = """\
class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        self.balance += amount
        return self.balance

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("the balance is too low")
        self.balance -= amount
        return self.balance
"""

_SEARCH = """\
def binary_search(items, target):
    low, high = 0, len(items) - 1
    while low <= high:
        middle = (low + high) // 2
        if items[middle] == target:
            return middle
        if items[middle] < target:
            low = middle + 1
        else:
            high = middle - 1
    return -1
"""

_CART = """\
function cartTotal(cart, taxRate) {
  let sum = 0;
  for (const item of cart.items) {
    if (item.quantity > 0) {
      sum += item.price * item.quantity;
    }
  }
  const tax = sum * taxRate;
  return { net: sum, tax: tax, gross: sum + tax };
}
"""

# Chats that ask for a source file again, with a change.
EDITS = [
    f"Rewrite this code with {change}. Reply with the code only.\n\n```{language}\n{code}```"
    for change, language, code in [
        ("the class renamed to Wallet", "python", _ACCOUNT),
        ("`items` renamed to `values`", "python", _SEARCH),
        ("`sum` renamed to `subtotal`", "javascript", _CART),
    ]
]

# Source files to continue. Each stops inside a method, or the model would just close the file.
BOILERPLATE = [
    """\
public class Customer {
    private String name;
    private String email;
    private String phone;
    private String street;
    private String city;
    private String country;

    public String getName() {
        return name;
    }

    public void setName(String name) {
        this.name = name;
    }

    public String getEmail() {""",
    """\
import unittest

from units import convert


class ConvertTest(unittest.TestCase):
    def test_metres_to_feet(self):
        result = convert(10, source="metres", target="feet")
        self.assertAlmostEqual(result, 32.81, places=2)

    def test_miles_to_kilometres(self):
        result = convert(10, source="miles", target="kilometres")
        self.assertAlmostEqual(result, 16.09, places=2)

    def test_pounds_to_kilograms(self):""",
]

ESSAYS = [
    f"{task} {subject}."
    for task in ("Write a story about", "Explain the history of", "Describe", "Write a poem about")
    for subject in (
        *("a lighthouse", "the printing press", "a mountain village", "the telescope"),
        *("a night train", "tea", "a coral reef", "chess"),
    )
]

# What a rollout might be asked.
PROBLEMS = [
    "A train covers 180 km in 2.5 hours, and then 120 km in 1.5 hours. What is its average speed "
    "over the whole journey? Think step by step.",
    "Write a Python function that merges two sorted lists into one sorted list, with a docstring.",
    "Solve the system 3x + 2y = 16 and 5x - y = 18. Show every step.",
    "A shop raises a price of 80 dollars by 25% and then lowers it by 20%. What is the final "
    "price? Explain your reasoning.",
]
