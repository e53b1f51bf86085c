// Example presets, for a server that has no tasks. The input texts are fictional.

const verbatim = { type: "string", "x-verbatim": true };
const buildObjectSchema = (properties) => ({ type: "object", properties, required: Object.keys(properties) });

export const examples = {
  "Support ticket": {
    schema: buildObjectSchema({
      customer: verbatim,
      order_id: verbatim,
      product: verbatim,
      issue: { enum: ["damaged", "late", "wrong item", "billing"] },
      amount_paid: { type: "number", minimum: 0 },
      wants_refund: { type: "boolean" },
    }),
    input:
      "Hi, this is Maya Chen. My order A-20417 came on Tuesday, but the glass teapot was cracked right down the " +
      "side. I paid $34.50 for it, and I would like my money back, please.",
  },
  "Calendar event": {
    schema: buildObjectSchema({
      title: { type: "string", maxLength: 60 },
      date: { type: "string", format: "date" },
      place: verbatim,
      guests: { type: "array", items: verbatim, maxItems: 6 },
    }),
    input: "Let's hold the design review on 12 March 2027 in the Harbour Room. Please invite Priya, Tom and Elena.",
  },
  "Delivery note (a conflict)": {
    schema: buildObjectSchema({
      supplier: verbatim,
      boxes: { type: "integer", minimum: 1, maximum: 100 },
    }),
    input: "Northwind Paper delivered 250 boxes to the loading dock this morning.",
  },
  "商品评价 (review, in Chinese)": {
    schema: buildObjectSchema({
      product: verbatim,
      price: { type: "number", description: "价格（元）" },
      sentiment: { enum: ["好评", "中评", "差评"] },
    }),
    input: "上周花了129元买的保温杯，装热水一整天都不凉，杯盖也不漏水，非常满意！",
  },
};
