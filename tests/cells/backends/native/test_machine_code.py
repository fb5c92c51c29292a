"""The assembly that this processor gets."""

import re

import pytest
from llvmlite import ir

from cells.backends.native import host, language, products
from cells.backends.native.views import View

pytestmark = pytest.mark.cpu_kernel


def assembly_of_a_product(monkeypatch):
    found, machine = [], host._machine(True)
    emit_object = machine.emit_object

    def record(module):
        found.append(machine.emit_assembly(module.clone()))
        return emit_object(module)

    def again(*arguments):
        multiply(*arguments)

    multiply = products._multiply.__wrapped__
    monkeypatch.setattr(machine, "emit_object", record)
    monkeypatch.setattr(products, "_multiply", language.routine(again, shared=True))
    signature = ir.FunctionType(language.VOID, [language.POINTER, language.INT])
    with language.define(ir.Function(ir.Module(), signature, "caller")) as (address, size):
        matrix = View(address, (size, size), (size, size))
        products.multiply(matrix, matrix, matrix, add=False)
    host._latest.result()
    return found[-1]


def test_the_products_inner_loops_keep_their_sums_in_registers(monkeypatch):
    blocks = re.split(r"^\.?LBB\w+:", assembly_of_a_product(monkeypatch), flags=re.MULTILINE)
    loops = [block for block in blocks if re.search(r"vfmadd|fmla", block)]
    if not loops:
        pytest.skip("this processor has no fused multiply-add")
    assert len(loops) >= products.STRIP_ROWS
    for loop in loops:
        last = [*re.finditer(r"vfmadd|fmla", loop)][-1].end()
        assert not re.search(
            r"[xyz]mm\d+, -?\d*\(%rsp\)|\(%rsp\), %[xyz]mm|\bq\d+, \[sp", loop[:last]
        )
