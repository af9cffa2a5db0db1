import assert from "node:assert/strict";

import { eventually } from "./processes";
import { lineOf, scenario } from "./scenario";

const PROGRAM = `import torch


def main():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 48)
    photos = torch.stack([ramp.expand(48, 48), ramp[:, None].expand(48, 48), torch.zeros(48, 48)])
    photos = torch.stack([photos, 1 - photos]).cuda()
    scores = (torch.arange(3000.0)[:, None] / 200).sin() * (torch.arange(3000.0) / 300).cos()
    scores[2000, 700], scores[400, 2500] = torch.nan, torch.inf
    named = {"<img src=x onerror=alert(1)>": scores.cuda()}
    ids = torch.randint(0, 1000, (64, 256))
    ids[41, 97] = 1420
    ids = ids.cuda()
    words = torch.nn.Embedding(1000, 8).cuda()(ids)
${"    # The error surfaces far below its cause.\n".repeat(40)}    print(words.sum().item())


main()
`;

scenario("at a fault, tensors can be seen, computed with and copied", async ({ open }) => {
  const editor = await open({ files: { "train.py": PROGRAM } });
  const picture = editor.report();
  const reads = (text: string) =>
    eventually(async () => assert.equal(await picture.locator("output").innerText(), text));
  const settled = () => picture.locator("canvas[aria-busy=false]").waitFor();
  const close = () => editor.command("View: Close Editor");
  await editor.startDebugging();

  await editor.cursorOn("train.py", lineOf(PROGRAM, "print(words"));
  await eventually(async () => assert.match((await editor.marks())[0]?.[0] ?? "", /^words = /));
  await editor.screenshot("culprit-in-view");
  await editor.evaluate("(ids >= 1000).nonzero()", "tensor([[41, 97]])");
  await editor.chooseFromMenu(editor.variableRow("ids"), "Copy Value");
  await eventually(async () => {
    const copied = await editor.page.evaluate<string>("navigator.clipboard.readText()");
    assert.match(copied, /value at the fault\) =\n\[\[ *\d+, .*\],\n \[/);
  });

  await editor.command("View: Hide Panel");
  await editor.press(/index 1420/, "View Tensor");
  await picture.getByText(/\[41, 97\] = 1420: breaks the rule/).waitFor();
  await settled();
  await editor.screenshot("picture-guilty");
  await picture.locator("canvas").press("0");
  await settled();
  await editor.screenshot("picture-whole");
  await close();

  await editor.chooseFromMenu(editor.variableRow("photos"), "View Tensor");
  await picture.getByText("source: rescued").waitFor();
  await picture.getByLabel("dim 0 at").fill("1");
  await reads("photos[1, 0, 0, 0] = 1.0");
  await picture.getByLabel("Rows").selectOption({ index: 1 });
  await picture.locator("canvas").press("ArrowDown");
  await picture.locator("canvas").press("Shift+ArrowRight");
  await reads("photos[1, 1, 0, 10] = 1.0");
  await picture.getByLabel("Image").check();
  await reads("photos[1, :, 0, 10] = 0.78723407, 1.0, 1.0");
  await settled();
  await editor.screenshot("picture-image");
  await close();

  await editor.command("saferepr: View Tensor");
  await editor.page.getByText("an expression that gives one").waitFor();
  await editor.page.keyboard.insertText("named['<img src=x onerror=alert(1)>']");
  await editor.page.keyboard.press("Enter");
  await picture.getByText("NaN: 1").waitFor();
  assert.equal(await picture.locator("img").count(), 0);
  await settled();
  await picture.locator("canvas").hover({ position: { x: 200, y: 200 } });
  await picture.getByText(/\]\[\d{3,}, \d{3,}\] = -?0\.\d+$/).waitFor();
  await editor.screenshot("picture-large");
  await picture.getByRole("button", { name: "Next marked" }).click();
  await reads("named['<img src=x onerror=alert(1)>'][400, 2500] = inf: infinity");
  await settled();
  await editor.screenshot("picture-numbers");

  await editor.chooseFromMenu(editor.variableRow("words"), "View Tensor");
  await editor.notification(/uncomputed/).waitFor();
});
